"""The texts with which an export is checked."""

PROSE = (
    "The ferry left the harbour at 6:45, twenty minutes late, with a cargo of slate and three bicycles. "
    "Nobody on board could say why the lighthouse had been painted green. Its keeper, who had studied "
    "chemistry in Lyon before the war, kept a record of every storm since 1952 and sold honey to visitors. "
    "How much does a kilogram of copper cost today? Prices rose by 12% in March, then fell again when "
    "the new mine opened. Proteins fold within microseconds, although predicting their shape took decades. "
    "Der Zug nach Basel fährt heute von Gleis neun. Please return the signed form (both pages) by Friday! "
)
SHORT_TEXTS = ["", "Is  the\tbridge open?", PROSE[:200], "Café ﬁn, 世界. " + PROSE[-60:]]
LONG_TEXT = PROSE * 5  # it reaches the last bucket, and takes several tiles
PROMPT = "Represent the text: "  # for a sentence model, which may leave a prompt out of its pooling
QUERY, DOCUMENTS = "Who sold honey?", [PROSE[:100], PROSE[200:300]]  # for a cross-encoder
IMAGE_PROMPT, PADDED_LENGTH = "A grey heron stands in fog at dawn, oil on canvas", 512
SOURCE, TARGET = PROSE[:200], PROSE[200:]
