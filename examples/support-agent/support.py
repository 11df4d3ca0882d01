"""A shop's support agent: its tools run here, a hook checks each refund, and a person allows it."""

import json
import sys
from dataclasses import dataclass

import berth
from berth import hooks, v1

INSTRUCTIONS = """You answer the customers of a small shop. Look an order up before you speak of it,
and refund what arrived damaged. Be brief."""


@dataclass
class Order:
    item: str
    status: str
    paid: float
    refunded: float = 0.0


ORDERS = {
    1001: Order("Desk lamp", "delivered", paid=40.0),
    1002: Order("Bookshelf", "shipped", paid=120.0),
}


@berth.tool
def find_order(number: int) -> Order:
    """Looks an order up by its number."""
    if number not in ORDERS:
        raise LookupError(f"there is no order {number}")
    return ORDERS[number]


@berth.tool
def refund(number: int, amount: float) -> str:
    """Pays an amount back on an order."""
    find_order(number).refunded += amount
    return f"Refunded {amount:.2f} on order {number}."


def check_refund(request: v1.DecideRequest) -> v1.DecideResponse:
    """The hook. It runs before the approval, so nobody is asked about an impossible refund."""
    arguments = json.loads(request.tool_call.arguments_json)
    order = ORDERS.get(arguments["number"])
    left = order.paid - order.refunded if order else 0
    if not 0 < arguments["amount"] <= left:
        return hooks.deny(f"At most {left:.2f} can be refunded on this order.")
    return hooks.allow()


def ask_supervisor(request: v1.ApprovalRequested) -> bool | str:
    print(
        f"Allow {request.name} {request.arguments_json}? (y, or why not)",
        file=sys.stderr,
    )
    answer = sys.stdin.readline().strip()
    return answer.lower() in ("y", "yes") or answer


def main(question: str) -> None:
    with berth.Client() as client, hooks.Server(before_tool=check_refund) as server:
        needs_approval = v1.PolicyRule(tool="refund", action=v1.POLICY_ACTION_ASK)
        agent = v1.Agent(
            agent_id="support",
            system_prompt=INSTRUCTIONS,
            policies={"default": v1.Policy(rules=[needs_approval])},
            hooks=[server.hook("refunds", tool="refund")],
        )
        client.save_agent(agent)
        result = client.run(
            question,
            agent="support",
            tools=[find_order, refund],
            approve=ask_supervisor,
        )
    if not result.success:
        sys.exit(result.error)
    print(result.output)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit('usage: support.py "QUESTION"')
    main(sys.argv[1])
