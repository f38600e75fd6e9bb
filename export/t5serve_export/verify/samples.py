"""The texts with which an export is tuned and checked. They differ, so that the check is a fair one."""

PROSE = (
    "The ferry left the harbour at 6:45, twenty minutes late, with a cargo of slate and three bicycles. "
    "Nobody on board could say why the lighthouse had been painted green. Its keeper, who had studied "
    "chemistry in Lyon before the war, kept a record of every storm since 1952 and sold honey to visitors. "
    "How much does a kilogram of copper cost today? Prices rose by 12% in March, then fell again when "
    "the new mine opened. Proteins fold within microseconds, although predicting their shape took decades. "
    "Der Zug nach Basel fährt heute von Gleis neun. Please return the signed form (both pages) by Friday! "
)
SHORT_TEXTS = ["", "Is  the\tbridge open?", PROSE[:200], PROSE[-120:] + "Café ﬁn, 世界."]
LONG_TEXT = PROSE * 5  # it reaches the last bucket, and takes several tiles
PROMPT = "Represent the text: "  # for a sentence model, which may leave a prompt out of its pooling
SOURCE, TARGET = PROSE[:200], PROSE[200:]

# int8 measures the size of each channel on these.
CALIBRATION = [
    "Who repaired the town clock after the flood?",
    "a red kite over wet sand, early morning, wide angle",
    "When was the first tunnel under the estuary finished, and what did it cost?",
    "I can't log in since yesterday's update. Could you reset my password?",
    "Le marché ouvre à huit heures, sauf le dimanche.",
    "Barley was grown on the terraces until about 1910, when cheaper grain began to arrive by rail. Most families "
    "then turned to sheep, and within a generation the irrigation channels had silted up. A survey in 1978 counted "
    "412 abandoned plots; about a third of them have since been replanted with vines.",
    "An enzyme lowers the energy that a reaction needs, but does not change its equilibrium. The rate rises with "
    "temperature up to roughly 40 degrees, above which the molecule loses its structure. Inhibitors bind either to "
    "the active site or elsewhere, and the two cases can be told apart by adding more substrate.",
    'The committee voted 7-4 to postpone the decision. "We have not seen the figures," its chair said on Tuesday, '
    "adding that the contract (worth $3.2 million a year) would run until June in any case. Opponents called the "
    "delay political. The home side, meanwhile, lost its fourth match in a row despite leading at half time.",
]
