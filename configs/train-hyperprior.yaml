# Learn α and β for total-variation denoising: hbmap train THIS_FILE --images DIRECTORY
output: out/hyperprior
simulate:
  sigma: 25
transforms:
  - class_path: RandomCrop
    init_args:
      size: [64, 64]
  - class_path: RandomHorizontalFlip
steps: 300
learning_rate: 0.1
half_life: 100
model:
  rule:
    class_path: HierarchicalLambda
    init_args:
      learn: true
  tol: 0.05 # the resulting gradient error is far below the variance between batches
