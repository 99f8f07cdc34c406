"""A script that compiles the regular expression on standard input to a DFA over bytes, with outlines-core.

It runs in its own process because determinization can take exponential time and memory, and cannot be interrupted.
The output is one row of 257 int32 values for each state: the next state for each byte or -1, then 1 if it accepts.
"""

import sys
from array import array

_EOS_ID = 256
_MAX_MEMORY_BYTES = 2**31


def main() -> None:
    """Write the DFA, or exit with a message. The first argument is the maximum number of states."""
    from outlines_core import Index, Vocabulary

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    vocabulary = Vocabulary(_EOS_ID, {bytes([byte]): [byte] for byte in range(_EOS_ID)})
    # Without the end anchor, the engine prefers the first alternative that matches, so a|ab would never give ab. It
    # rejects an anchor that can be reached without a byte, hence the leading space, which the initial state skips.
    pattern = rf" (?:{sys.stdin.buffer.read().decode()})\z"
    try:
        index = Index(pattern, vocabulary)
    except ValueError as error:
        sys.exit(
            "is invalid, matches no text, or uses lookaround, a backreference or a word boundary, which "
            f"are unsupported ({str(error)[:120]})."
        )
    transitions = index.get_transitions()
    max_states = int(sys.argv[1])
    state_count = len(transitions) - 1
    if state_count > max_states:
        sys.exit(f"is too large: it needs {state_count:,} states, and the limit is {max_states:,}.")
    accepting_states = index.get_final_states()
    states = [transitions[index.get_initial_state()][ord(" ")]]
    state_indices = {states[0]: 0}
    for state in states:
        row = array("i", [-1] * _EOS_ID + [state in accepting_states])
        for byte, next_state in sorted(transitions.get(state, {}).items()):
            if byte != _EOS_ID:
                if next_state not in state_indices:
                    state_indices[next_state] = len(states)
                    states.append(next_state)
                row[byte] = state_indices[next_state]
        sys.stdout.buffer.write(row.tobytes())


if __name__ == "__main__":
    main()
