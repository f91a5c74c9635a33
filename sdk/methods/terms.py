"""The definitions that a page gives for its method's terms and units, for a reader who does not know the method."""

SIDE_TERMS = {
    "Prototype": "A visual pattern that the model learned. Each class is scored by a few prototypes and nothing else.",
    "Region": "The outlined part of an image in which a prototype responds.",
    "Training patch": "A crop of a training image in which the same prototype responds strongly.",
    "Contribution": "The strength of a prototype's response times its weight for the class, in logits.",
    "Logit": "A class's starting value (the bias) plus its contributions. A logit of 0 is a score of 50%, +2 is 88% "
    "and −2 is 12%. Each class has its own score, so the scores need not sum to 100%.",
    "Decided": "Exactly one class has enough evidence, and the image resembles the training images. A decided "
    "answer can still be wrong.",
    "Not decided": "No class has enough evidence, several classes have, or the image is unknown.",
    "Unknown": "The image is unlike the training images, so its scores are not reliable.",
    "Novelty": "The percentage of held-out images (of the training data's kind, but not trained on) that are more "
    "familiar to the model than this one.",
}

TERMS_BY_METHOD = {
    "side": SIDE_TERMS,
    "eeac": {
        "Score": "The probability that the model gives to the class.",
        "Concept": "A part of the image, such as an object or a piece of one. Its number applies to one image only.",
        "Value": "The mean change of the score when a concept is shown instead of hidden, over combinations of the "
        "other concepts (its Shapley value). The values sum to the score less the score with all concepts hidden.",
        "Points": "Percentage points of the score: +10 takes it from 40% to 50%.",
        "±": "The 95% interval of a value that was estimated from a sample of the combinations.",
    },
    "cam": {
        "Score": "The probability that the model gives to the class.",
        "Cell": "One position of the grid on which the model computes its last features.",
        "Logit": "The number from which the score is computed: a constant (the bias) plus what each cell adds.",
    },
}
"""By method name, the definition of each term."""
