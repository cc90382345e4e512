# One confocal frame, with photon noise, from Zhang, Howard et al.
input: "data:microscopy/Confocal_FISH_3.png:[128:384, 128:384]"
output: out/confocal
