import verifiers.v1 as vf


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calc"

    @vf.tool
    def add(self, a: int, b: int) -> str:
        """Add two numbers."""
        return f"sum={a + b}"


if __name__ == "__main__":
    Calculator.run()
