# deepinv's BM3D as a plug-and-play prior: the default strength against the oracle's.
images: ["skimage:camera:[100:196, 200:296]", "skimage:brick:[0:96, 0:96]"]
output: out/compare-denoiser
figures: 0
problems:
  denoising:
    sigma: 25
  inpainting:
    sigma: 5
    operator: {class_path: RandomInpainting, init_args: {share: 0.3}}
methods:
  TV: {knows_sigma: false}
  BM3D:
    knows_sigma: false
    model:
      prior: &bm3d
        class_path: Denoiser
        init_args:
          module: {class_path: deepinv.models.BM3D, init_args: {use_legacy: false}}
  BM3D, oracle: {knows_sigma: false, model: {prior: *bm3d, rule: Oracle}}
