# One wide-field frame of three dyes, with correlated noise, from Zhang, Howard et al.
input: "data:microscopy/WideField_BPAE_raw_rgb_new1.png:[128:384, 128:384]"
output: out/wide-field
separate_channels: true # each dye has its own noise level and its own edges
