# Train the shipped weights of FieldOfExperts from the directories bsd400 and bsd_colour:
#   hbmap train THIS_FILE --images "$HBMAP_DATA/bsd[4_]*/*.png"
# To fine-tune them instead, see docs/learned-prior.md.
output: out/field-of-experts
objective: experts
simulate:
  sigma: 55 # the largest noise level
transforms:
  - class_path: RandomCrop
    init_args:
      size: [48, 48]
  - class_path: RandomHorizontalFlip
  - class_path: RandomVerticalFlip
  - class_path: RGB
steps: 8000
batch_size: 16
learning_rate: 0.025
half_life: 1600
validate_every: 500
validation_size: 100
model:
  prior:
    class_path: FieldOfExperts
    init_args:
      pretrained: false
  rule: AutoLambda # stored in the checkpoint, for hbmap run
