"""Write tickets.csv: made-up support tickets, each with the team that should get it."""

import csv
import random
from pathlib import Path

GOODS = "kettle lamp chair radio clock tent desk stove fan mirror toaster heater camera bike printer sofa"
PROBLEMS = {
    "Payment": [
        "I was charged twice for the {}.",
        "The invoice for my {} is wrong.",
        "My card was declined when I bought a {}.",
        "Where is the refund for my {}?",
        "You billed me too much for the {}.",
        "My coupon was not taken off the {}.",
        "Can I pay for the {} in instalments?",
        "I need a receipt for the {}.",
        "The price of the {} went up at checkout.",
        "Why is there extra tax on my {}?",
    ],
    "Delivery": [
        "My {} has not arrived yet.",
        "The courier left my {} at the wrong house.",
        "Tracking for the {} shows nothing.",
        "When will you ship my {}?",
        "The parcel with my {} is lost.",
        "Please send the {} to my new address.",
        "My {} is stuck at the depot.",
        "I missed the driver who had my {}.",
        "The {} is a week late.",
        "Can the {} come on Friday instead?",
    ],
    "Repair": [
        "My {} stopped working.",
        "The {} has a crack in it.",
        "A screw fell out of my {}.",
        "The {} makes a grinding noise.",
        "Can you fix my broken {}?",
        "Smoke is coming from the {}.",
        "My {} fell apart after a day.",
        "The {} needs a spare part.",
        "One side of the {} is bent.",
        "My {} is getting rusty.",
    ],
}
ENDINGS = ["", "", " Thanks.", " Please help.", " It is urgent."]

rng = random.Random(0)
# A problem occurs once with each product, so a held-out ticket is more than another with a new ending.
rows = [
    (f"{problem.format(good)}{rng.choice(ENDINGS)}\nPick one: Repair, Payment, Delivery", team)
    for team, problems in PROBLEMS.items()
    for problem in problems
    for good in GOODS.split()
]
rng.shuffle(rows)
with Path("tickets.csv").open("x", newline="", encoding="utf-8") as file:
    csv.writer(file).writerows([("prompt", "answer"), *rows])
print(f"Wrote {len(rows)} tickets to tickets.csv")
