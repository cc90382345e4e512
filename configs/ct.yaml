# Every eighth view of one row of TomoPy's tooth, from the raw counts.
input: "data:ct_tooth/tooth.h5:exchange/data[::8, 0]"
output: out/ct
counts:
  flat: "data:ct_tooth/tooth.h5:exchange/data_white[:, 0]"
  dark: "data:ct_tooth/tooth.h5:exchange/data_dark[:, 0]"
  binning: 4
operator:
  class_path: Radon
  init_args:
    size: 160
    angles: "data:ct_tooth/tooth.h5:exchange/theta[::8]"
    center: 73.675
