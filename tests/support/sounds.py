"""Sound files, as libsndfile and FFmpeg write them."""

import io
from types import SimpleNamespace

import av
import numpy as np
import soundfile

RATE = 16_000


def as_file(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def recorded(samples, container, codec, rate=RATE, to_pipe=True, **options):
    """What is written to a pipe cannot have its header completed."""
    file = io.BytesIO()
    with av.open(SimpleNamespace(write=file.write) if to_pipe else file, "w", container) as output:
        stream = output.add_stream(codec, rate, options, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
