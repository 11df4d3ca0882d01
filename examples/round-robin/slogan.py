"""A writer and a reviewer take turns until the reviewer approves."""

import sys

import berth
from berth import v1

WRITER = "Offer one slogan and nothing else. Take the reviewer's advice."
REVIEWER = "Name the slogan's weakest word. If it has none, say only APPROVED."

ROUND = v1.RoundRobin(
    participants=[
        v1.Participant(agent_id="writer", system_prompt=WRITER),
        v1.Participant(agent_id="reviewer", system_prompt=REVIEWER),
    ],
    max_speeches=8,
    closing_phrase="APPROVED",
)


def main(product: str) -> None:
    with berth.Client() as client:
        result = client.run(f"Write a slogan for {product}.", round_robin=ROUND)
    for speech in result.round.speeches:
        print(f"{speech.agent_id}: {speech.output}")
    if result.round.end != v1.ROUND_END_CLOSING_PHRASE:
        sys.exit(result.error or "The reviewer approved no slogan.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit('usage: slogan.py "PRODUCT"')
    main(sys.argv[1])
