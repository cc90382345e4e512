# Set11 under a measured camera shake (Levin et al.), with the scene beyond the frame unknown.
images: data:set11
output: out/deblurring
score: {crop: 9} # the border that lies outside the measured frame
problems:
  shake:
    sigma: [2.55, 7.65]
    operator: {class_path: Blur, init_args: {kernel: "data:levin09/im01_ker01.mat:f"}}
methods:
  TV: {}
  TV, hierarchical: {model: {rule: HierarchicalLambda}}
  TV, oracle: {model: {rule: Oracle}}
