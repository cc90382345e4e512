# Learn the filters of an ℓ₁ prior, with α and β: hbmap train THIS_FILE --images DIRECTORY
output: out/filters
simulate:
  sigma: 25
transforms:
  - class_path: RandomCrop
    init_args:
      size: [48, 48]
  - class_path: RandomHorizontalFlip
  - class_path: RandomVerticalFlip
steps: 1500
learning_rate: 0.02
half_life: 300
validate_every: 100
model:
  prior:
    class_path: L1
    init_args:
      transform:
        class_path: FilterBank
        init_args:
          size: 5
  rule:
    class_path: HierarchicalLambda
    init_args:
      learn: true
  # The exact gradient of a redundant ℓ₁ prior is discontinuous. A truncated solve smooths it.
  tol: 0
  max_iter: 50
