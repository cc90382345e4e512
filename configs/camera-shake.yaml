# A photograph and its measured blur kernel, from Levin, Weiss, Durand and Freeman (2009).
input: data:levin09/im01_ker01.mat:y
output: out/camera-shake
operator:
  class_path: Blur
  init_args:
    kernel: "data:levin09/im01_ker01.mat:f[::-1, ::-1]" # these files store it rotated by 180°
