"""Finds registers that PTX overwrites while an asynchronous Hopper product may still be reading them."""

import re

_REGISTER = re.compile(r"%\w+")
_LABEL = re.compile(r"(\$L\w+):")
_NO_RESULT = ("st.", "red.", "bar.", "cp.", "stmatrix", "mbarrier.init", "prefetch", "fence", "setmaxnreg")


def overwritten_operands(ptx):
    """The instructions, on any path, that write the left operand of a `wgmma` that is in flight."""
    lines = [line.partition("//")[0].strip() for line in ptx.splitlines()]
    labels = {match[1]: index for index, line in enumerate(lines) if (match := _LABEL.match(line))}
    # A state is a line, the operands of each committed group that is in flight, and those not yet committed.
    found, seen, states = set(), set(), [(0, (), frozenset())]
    while states:
        index, groups, issued = state = states.pop()
        if state in seen or index == len(lines):
            continue
        seen.add(state)
        predicate, opcode, operands = re.match(r"(@\S+\s+)?(\S*)\s*(.*)", lines[index]).groups()
        if opcode.startswith("wgmma.mma_async"):
            _, *left = re.findall(r"\{(.*?)\}", operands)
            issued |= set(_REGISTER.findall("".join(left)))
        elif opcode.startswith("wgmma.commit_group"):
            groups, issued = (*groups, issued)[-8:], frozenset()
        elif opcode.startswith("wgmma.wait_group"):
            groups = groups[max(len(groups) - int(operands.rstrip(";")), 0) :]
        elif opcode.startswith(("bra", "brx")):
            if (target := operands.rstrip(";")) in labels:
                states.append((labels[target], groups, issued))
            if opcode.startswith("brx"):  # into each role of a warp-specialised kernel
                states += [(start, (), frozenset()) for start in _branch_targets(ptx, labels)]
            if not predicate:
                continue
        elif not opcode.startswith(_NO_RESULT):
            result = re.match(r"\{.*?\}|[^,]*", operands)[0]
            if issued.union(*groups).intersection(_REGISTER.findall(result)):
                found.add(lines[index])
        states.append((index + 1, groups, issued))
    return found


def _branch_targets(ptx, labels):
    listed = "".join(re.findall(r"\.branchtargets(.*?);", ptx, re.DOTALL))
    return [labels[name] for name in re.findall(r"\$L\w+", listed)]
