# A photograph with unknown camera shake, from Levin, Weiss, Durand and Freeman (2009).
input: data:levin09/im01_ker01.mat:y
output: out/blind-deblurring
operator:
  class_path: Blur
  init_args:
    kernel: auto # auto:45 sets the side of the kernel, in pixels
