"""What a search took for granted, so that the user can correct it."""

from collections.abc import Iterator

from sharding.config.memory import spell_rate
from sharding.plan.links import group_figures, hosts_of, network_link
from sharding.plan.ranking import Layout


def assumptions(layout: Layout) -> Iterator[str]:
    plan, estimate = layout.plan, layout.estimate
    if estimate is None:
        return
    given = "" if plan.config.prompt_tokens else " (--prompt-tokens)"
    yield f"prompts of {estimate.prompt_tokens:,} tokens{given}, and a cache of {plan.cache_tokens:,}"
    kinds = {it.target.product or str(it.target): it for it in plan.groups}
    for name, group in kinds.items():
        figures = group_figures(plan, group)
        source = (
            "a guess; `hardware` in the config corrects it" if group.spec.hardware.bandwidth else "its peaks"
        )
        rates = (
            f"{spell_rate(figures.bandwidth or 0, 'B/s')} and {spell_rate(figures.compute or 0, 'FLOP/s')}"
        )
        yield f"{name}: {rates} ({source})"
    if (hosts := len(set(hosts_of(plan).values()))) > 1:
        link = network_link(group_figures(plan, plan.stages[0]))
        given = "" if plan.config.hardware.network else " (--network)"
        rate = spell_rate(8 * link.rate, "b/s")
        yield f"{hosts} hosts, joined at {rate}{given} with {link.latency * 1e6:.0f} µs for an exchange"
    elif len(plan.all_devices) > 1:
        yield "all devices are in one host (--per-host, --network)"
