"""What rank 0 broadcasts to the other ranks, as MessagePack. Fields come from the types, so none can be omitted."""

from typing import Any

import msgspec
import numpy as np

from lowbit.core.batch import Batch, EncoderBatch, SamplingMetadata


class Forward(msgspec.Struct, tag=True):
    batch: Batch


class Sample(msgspec.Struct, tag=True):
    metadata: SamplingMetadata


class StartEncoder(msgspec.Struct, tag=True):
    batch: EncoderBatch


class ResumeEncoder(msgspec.Struct, tag=True):
    """Run the encoder until it next yields."""


class Stop(msgspec.Struct, tag=True):
    pass


Message = Forward | Sample | StartEncoder | ResumeEncoder | Stop


def encode_message(message: Message) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_numpy)


def decode_message(data: bytes | memoryview) -> Message:
    message: Message = _DECODER.decode(data)
    return message


def _encode_numpy(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, np.ascontiguousarray(value).data
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"A value of type {type(value).__name__} cannot be sent to other ranks.")


def _decode_array(_type: type, encoded: Any) -> object:
    dtype, shape, data = encoded
    return np.frombuffer(data, dtype).reshape(shape).copy()  # Back ends expect writable arrays.


_DECODER = msgspec.msgpack.Decoder(Message, dec_hook=_decode_array)
