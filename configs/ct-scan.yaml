# TomoPy's tooth at full size, from the raw counts, flats, darks and angles of its Data Exchange file.
input: "data:ct_tooth/tooth.h5"
output: out/ct-scan
operator: CTScan
