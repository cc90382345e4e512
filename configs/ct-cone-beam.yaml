# A cone-beam scan in a Data Exchange file, here scan.h5 beside this config, of 512×512 pixels.
input: scan.h5
output: out/ct-cone-beam
shape: [128, 128, 128]
counts:
  binning: 4
operator:
  class_path: ConeBeam
  init_args:
    angles: "scan.h5:exchange/theta"
    source_distance: 400 # in voxels
    detector_distance: 200
    detector_shape: [128, 128] # after binning
    detector_spacing: 1.5
