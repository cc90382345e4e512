# The weights that ship with the package:
#   python scripts/train_weight_correction.py --config THIS_FILE
images: [data:bsd400, data:bsd_colour]
cache_directory: out/noise/paths
output: out/noise/correction.pt
problem_batches:
  mixed: 856
  photograph: 241
  fluorescence: 320
  defocus: 91
  camera shake: 137
  hand-held camera: 250
  scanner: 150
  simulated scan: 60
  soft defocus: 109
  enlargement: 190
  colour camera: 130
steps: 7000
batch_size: 256
learning_rate: 0.006
seed: 0
