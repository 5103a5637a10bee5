"""Measures Edge at its limits: overload, health under load, start-up, large bodies and many connections."""

from bench.figures import verdict_table, write_results
from bench.host import describe_run, say
from bench.limits import footprint, pressure, priority
from bench.limits.finding import Finding, Plan
from bench.options import add_filter, new_parser, noting_failure, run_command

CHECKS = {
    "overload": pressure.overload,
    "priority": priority.priority,
    "ping": pressure.ping,
    "startup": footprint.startup,
    "sizes": footprint.sizes,
    "connections": pressure.connections,
}


def main() -> list[str]:
    parser = new_parser("bench.limits", __doc__, rounds=3, seconds=3)
    add_filter(parser, "--checks", CHECKS)
    options = parser.parse_args()
    plan = Plan(options.rounds, options.seconds)
    setup = describe_run("bench.limits") | {"runs": f"{plan.rounds} of {plan.seconds} s each"}
    failures: list[str] = []
    findings: dict[str, Finding] = {}
    for name in options.checks:
        say(f"Checking {name}")
        with noting_failure(failures, name):
            findings[name] = CHECKS[name](plan)
    sections = {"Targets": verdict_table(verdict for finding in findings.values() for verdict in finding.verdicts)}
    sections |= {finding.title: finding.text for finding in findings.values()}
    figures = {name: {"targets": finding.verdicts, "rounds": finding.rounds} for name, finding in findings.items()}
    write_results(options.output / "limits", sections, setup, failures, figures)
    return failures


if __name__ == "__main__":
    run_command(main)
