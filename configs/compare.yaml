# A small comparison on images that ship in scikit-image.
images: ["skimage:camera:[60:316, 130:386]", "skimage:coins"]
output: out/compare
problems:
  sensing:
    sigma: 10
    operator: {class_path: CompressiveSensing, init_args: {ratio: 0.25}}
methods:
  Least squares: {model: {rule: LeastSquares}}
  Default, no σ: {knows_sigma: false}
  Oracle: {model: {rule: Oracle}}
