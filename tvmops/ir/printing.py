"""Expressions as text, for errors and for tests."""

from tvmops.ir.expr import Expr

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "=="}


def show(expr: Expr, depth: int = 12) -> str:
    if not depth:
        return "..."
    args = [show(arg, depth - 1) for arg in expr.args]
    match expr.op:
        case "const":
            return f"{expr.value:g}" if isinstance(expr.value, float) else str(expr.value)
        case "size":
            return f"({expr.value})"
        case "axis":
            return str(expr.value[0])
        case "operand":
            return "{}{}".format(*expr.value)
        case "linear":
            coefficients, constant = expr.value
            terms = [arg if c == 1 else f"{c}*{arg}" for arg, c in zip(args, coefficients)]
            text = " + ".join(terms + [str(constant)] * bool(constant))
            return f"({text.replace('+ -', '- ')})"
        case "quotient" | "residue":
            return f"({args[0]} {'//' if expr.op == 'quotient' else '%'} {expr.value})"
        case "load":
            return f"{expr.value!r}[{', '.join(args)}]"
        case "cast":
            return f"{expr.dtype}({args[0]})"
        case "reduce" if expr.value[2] == "sort":
            return f"sort({args[2]} along {args[3]})"
        case "reduce":
            kind, rank, which = expr.value
            return f"reduce_{kind}({args[rank + which]} over {', '.join(args[:rank])})"
    if expr.op in _INFIX:
        return f"({args[0]} {_INFIX[expr.op]} {args[1]})"
    return f"{expr.op}({', '.join(args)})"
