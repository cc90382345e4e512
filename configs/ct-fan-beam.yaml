# A simulated fan-beam scan of 18 views. Without simulate, the input is a sinogram.
input: "skimage:phantom:[::4, ::4]"
output: out/ct-fan-beam
simulate:
  sigma: 50
operator:
  class_path: FanBeam
  init_args:
    size: 100
    angles: [0, 20, 40, 60, 80, 100, 120, 140, 160, 180, 200, 220, 240, 260, 280, 300, 320, 340]
    source_distance: 200
    detector_distance: 100
    detector_spacing: 1.5
