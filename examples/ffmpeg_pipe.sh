#!/usr/bin/env bash
# sr-upscale between two ffmpeg processes: examples/ffmpeg_pipe.sh IN.mp4 OUT.mp4
# Y4M has no tag for the color matrix, so the first ffmpeg converts to BT.709 and the second says so.
set -euo pipefail

ffmpeg -v error -i "$1" -vf scale=out_color_matrix=bt709,format=yuv420p -f yuv4mpegpipe - |
    sr-upscale - -o - |
    ffmpeg -v error -i - -i "$1" -map 0:v -map '1:a?' -c:v libx264 -crf 16 -colorspace bt709 -c:a copy "$2"
