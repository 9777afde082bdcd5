# How the demo detector reads a picture, and what its output means.
passes: []
input: {resize: stretch, color: rgb, mean: 0, std: 255}
task: {kind: detection, decoder: yolov5}
