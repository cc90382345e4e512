# The experiment of Pereyra, Bioucas-Dias and Figueiredo (2015), on an image from scikit-image.
input: skimage:camera
output: out/paper
simulate:
  sigma: 3.1623 # σ² = 10
operator:
  class_path: CompressiveSensing
  init_args:
    ratio: 0.5
model:
  prior:
    class_path: L1
    init_args:
      transform: DirectionalWavelet
  rule:
    class_path: HierarchicalLambda
    init_args:
      alpha: 1.0
      beta: 1.0
      estimator: joint
