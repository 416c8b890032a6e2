"""Encode single-byte layers of a LAZ chunk: the class, the flags and extra bytes.

The output equals that of LASzip's version 3 coders for point formats 6 to 10, byte for byte. LAZ libraries encode only
whole points, which takes several times as long. Each layer is a sequence of symbols, one for every point but the
first, and each symbol is arithmetically coded with the adaptive model that its context selects.
"""

import numpy as np

from lidarseg.geometry.jit import kernel

RETURNS_OFFSET, FLAGS_OFFSET, CLASSIFICATION_OFFSET = 14, 15, 16  # in a point record
CHANNEL_COUNT = 4
CHANNEL_SHIFT, CHANNEL_MASK = 4, 0b11  # the scanner channel lies between the flags
CONTEXTS_PER_CHANNEL = 64
BYTE_SYMBOL_COUNT, FLAG_SYMBOL_COUNT = 256, 64

# The arithmetic coder
INTERVAL_MASK = (1 << 32) - 1
MIN_INTERVAL = 1 << 24
PROBABILITY_BITS = 15
MAX_TOTAL_COUNT = 1 << PROBABILITY_BITS
MAX_BYTES_PER_SYMBOL, MAX_CLOSING_BYTES = 2, 8
# Columns of the state of a model
TOTAL_COUNT, UPDATE_PERIOD, SYMBOLS_UNTIL_UPDATE = 0, 1, 2


def encode_layer(records: np.ndarray, offset: int) -> np.ndarray:
    """Return the layer of one byte of a chunk's points, as uint8. The layer of a constant byte is empty.

    Args:
        records: The chunk's point records: uint8, shape (point_count, record_size).
        offset: `CLASSIFICATION_OFFSET`, `FLAGS_OFFSET`, or the offset of an extra byte.
    """
    if offset == CLASSIFICATION_OFFSET:
        symbols, contexts, has_changes = _model_classification(records)
    elif offset == FLAGS_OFFSET:
        symbols, contexts, has_changes = _model_flags(records)
    else:
        symbols, contexts, has_changes = _model_extra_byte(records, offset)
    if not has_changes:
        return np.empty(0, np.uint8)
    return _encode_symbols(symbols, contexts, FLAG_SYMBOL_COUNT if offset == FLAGS_OFFSET else BYTE_SYMBOL_COUNT)


@kernel
def _get_channel(records: np.ndarray, index: int) -> int:
    return np.int64(records[index, FLAGS_OFFSET]) >> CHANNEL_SHIFT & CHANNEL_MASK  # type: ignore[return-value]


@kernel
def _find_previous_values(records: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return each point's predecessor value in its scanner channel. A channel's first point follows any channel."""
    previous_values = np.empty(len(values), np.uint8)
    last_by_channel = np.full(CHANNEL_COUNT, -1)
    for index in range(len(values)):
        channel = _get_channel(records, index)
        last_value = last_by_channel[channel]
        previous_values[index] = last_value if last_value >= 0 else values[max(index - 1, 0)]
        last_by_channel[channel] = values[index]
    return previous_values


@kernel
def _model_classification(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The context is the channel, the low five bits of the previous class, and whether the pulse has one return."""
    codes = records[:, CLASSIFICATION_OFFSET].copy()
    previous_codes = _find_previous_values(records, codes)
    contexts = np.empty(len(codes), np.uint8)
    for index in range(len(codes)):
        return_count, return_number = divmod(np.int64(records[index, RETURNS_OFFSET]), 16)
        is_single_return = 1 if return_number == 1 and return_count <= 1 else 0
        channel_context = (previous_codes[index] & 0x1F) << 1 | is_single_return
        contexts[index] = _get_channel(records, index) * CONTEXTS_PER_CHANNEL + channel_context
    return codes[1:], contexts[1:], bool((codes != codes[0]).any())


@kernel
def _model_flags(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """The symbol is the flags byte without the channel. The context is the channel and the previous symbol."""
    flags = np.empty(len(records), np.uint8)
    for index in range(len(records)):
        flags_byte = records[index, FLAGS_OFFSET]
        flags[index] = flags_byte & 0x0F | (flags_byte & 0xC0) >> 2
    contexts = _find_previous_values(records, flags)
    for index in range(len(records)):
        contexts[index] += _get_channel(records, index) * CONTEXTS_PER_CHANNEL
    return flags[1:], contexts[1:], bool((flags != flags[0]).any())


@kernel
def _model_extra_byte(records: np.ndarray, offset: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """The symbol is the difference from the last value, modulo 256.

    Version 3 has two irregularities that decoders rely on. The context is the scanner channel only where that changes,
    and 0 elsewhere. On a return to a context that was used before, the last value is still that of the context left.
    """
    differences = np.zeros(len(records), np.uint8)
    contexts = np.zeros(len(records), np.uint8)
    last_by_context = np.full(CHANNEL_COUNT, -1)
    previous_channel = previous_context = _get_channel(records, 0)
    last_by_context[previous_context] = records[0, offset]
    for index in range(1, len(records)):
        channel = _get_channel(records, index)
        context = channel if channel != previous_channel else 0
        value_context = previous_context
        if last_by_context[context] < 0:
            last_by_context[context] = last_by_context[previous_context]
            value_context = context
        differences[index] = (records[index, offset] - last_by_context[value_context]) & 0xFF
        contexts[index] = context
        last_by_context[value_context] = records[index, offset]
        previous_channel, previous_context = channel, context
    return differences[1:], contexts[1:], bool(differences.any())


@kernel
def _update_model(counts: np.ndarray, cumulative: np.ndarray, state: np.ndarray) -> None:
    """Recompute a model's cumulative probabilities from its symbol counts, and lengthen its update period."""
    state[TOTAL_COUNT] += state[UPDATE_PERIOD]
    if state[TOTAL_COUNT] > MAX_TOTAL_COUNT:
        for symbol in range(len(counts)):
            counts[symbol] = (counts[symbol] + 1) >> 1
        state[TOTAL_COUNT] = counts.sum()
    scale = (1 << 31) // state[TOTAL_COUNT]
    running_count = 0
    for symbol in range(len(counts)):
        cumulative[symbol] = (scale * running_count) >> (31 - PROBABILITY_BITS)
        running_count += counts[symbol]
    state[UPDATE_PERIOD] = min((5 * state[UPDATE_PERIOD]) >> 2, (len(counts) + 6) << 3)
    state[SYMBOLS_UNTIL_UPDATE] = state[UPDATE_PERIOD]


@kernel
def _initialize_model(counts: np.ndarray, cumulative: np.ndarray, state: np.ndarray) -> None:
    counts[:] = 1
    state[UPDATE_PERIOD] = len(counts)
    _update_model(counts, cumulative, state)
    state[UPDATE_PERIOD] = state[SYMBOLS_UNTIL_UPDATE] = (len(counts) + 6) >> 1


@kernel
def _encode_symbols(symbols: np.ndarray, contexts: np.ndarray, symbol_count: int) -> np.ndarray:
    """Narrow the 32-bit interval [base, base + length) for each symbol, and emit its leading bytes as they settle."""
    context_count = CHANNEL_COUNT * CONTEXTS_PER_CHANNEL
    counts = np.empty((context_count, symbol_count), np.int32)
    cumulative = np.empty((context_count, symbol_count), np.int32)
    states = np.zeros((context_count, 3), np.int64)
    # A digit may exceed 255 by a carry out of `base`. Carries are propagated at the end.
    digits = np.zeros(MAX_BYTES_PER_SYMBOL * len(symbols) + MAX_CLOSING_BYTES, np.uint16)
    digit_count, base, length = 0, 0, INTERVAL_MASK
    for index in range(len(symbols)):
        symbol, context = symbols[index], contexts[index]
        if states[context, TOTAL_COUNT] == 0:
            _initialize_model(counts[context], cumulative[context], states[context])
        unit = length >> PROBABILITY_BITS
        start = cumulative[context, symbol] * unit
        end = length if symbol == symbol_count - 1 else cumulative[context, symbol + 1] * unit
        base += start
        length = end - start
        while length < MIN_INTERVAL:
            digits[digit_count] = base >> 24
            digit_count += 1
            base = (base << 8) & INTERVAL_MASK
            length <<= 8
        counts[context, symbol] += 1
        states[context, SYMBOLS_UNTIL_UPDATE] -= 1
        if states[context, SYMBOLS_UNTIL_UPDATE] == 0:
            _update_model(counts[context], cumulative[context], states[context])

    # The last four bytes are a value inside the interval, with as few significant bytes as its length allows.
    if length > 2 * MIN_INTERVAL:
        digits[digit_count] = (base + MIN_INTERVAL) >> 24
    else:
        base += MIN_INTERVAL >> 1
        digits[digit_count] = base >> 24
        digits[digit_count + 1] = (base >> 16) & 0xFF
    return _propagate_carries(digits[: digit_count + 4])


@kernel
def _propagate_carries(digits: np.ndarray) -> np.ndarray:
    output = np.empty(len(digits), np.uint8)
    carry = 0
    for index in range(len(digits) - 1, -1, -1):
        total = digits[index] + carry
        output[index] = total & 0xFF
        carry = total >> 8
    return output
