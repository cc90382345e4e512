# The weights that ship with the package: python scripts/train_noise_network.py --config THIS_FILE
images: [data:bsd400, data:bsd_colour]
output: out/noise/network.pt
simulations: 90000
steps: 22000
batch_size: 96
learning_rate: 0.004
seed: 0
