# A fluorescence stack whose file states its voxel size. Pass it as --input, and edit the optics.
input: stack.tif
output: out/deconvolution
separate_channels: true # each dye has its own noise level and its own edges
operator:
  class_path: Microscope
  init_args:
    numerical_aperture: 1.4
    wavelength: 0.52 # of the emission, in micrometres; [0.46, 0.52] for two channels
    pinhole: null # wide-field; for a confocal microscope, the diameter in Airy units
model:
  nonnegative: true
