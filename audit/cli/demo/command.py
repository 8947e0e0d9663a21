"""`dpaudit demo`."""

from dpaudit.audit.cli.output import show, working


def demo() -> None:
    """Audit a correct and a broken release, and a correct and a broken Opacus script."""
    from rich.console import Group
    from rich.rule import Rule

    from dpaudit.audit.cli.demo.audits import demonstrations
    from dpaudit.audit.render.terminal import renderable

    audits = demonstrations()
    for number, (title, audit) in enumerate(audits.items(), start=1):
        show(Rule(f"{number} of {len(audits)}: {title}", align="left"))
        with working() as progress:
            report = audit(progress)
        show(Group(renderable(report.document()), ""))
    show("Now try your own code: `dpaudit mechanism --help` or `dpaudit training --help`.")
