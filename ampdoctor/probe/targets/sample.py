"""Ordinary prose to train on. Random tokens would give a pretrained model activations that it never meets."""

PASSAGES = (
    "The ferry leaves at seven, unless there is fog on the river. On those mornings the passengers wait in the cafe, "
    "where the owner keeps a radio tuned to the harbour master.",
    "To make the dough, mix 500 grams of flour with a teaspoon of salt and 350 ml of warm water. Cover the bowl and "
    "leave it overnight.",
    "Why does ice float? Water expands as it freezes, because its molecules settle into an open lattice. A block of "
    "ice therefore weighs less than the same volume of liquid.",
    '"I thought you had the keys," she said. He searched his coat again, and then they both looked through the window '
    "at the kitchen table.",
    "The council voted 9 to 4 on Tuesday to close the old bridge to lorries. Repairs will begin in the spring and are "
    "expected to take eighteen months.",
    "A binary search compares the target with the middle item of a sorted list, and then discards the half that cannot "
    "hold it. A million items need at most twenty comparisons.",
    "The battery lasts barely three hours and the hinge broke in the first week. I would not buy this laptop again.",
    "Bees tell each other where flowers are by dancing on the comb. The angle of the dance gives the direction, and "
    "its length gives the distance.",
    "Thank you for your letter of 12 March. We have refunded the second payment, and it should reach your account "
    "within five working days.",
    "A train covers 180 kilometres in an hour and a half. Its average speed is 180 / 1.5 = 120 kilometres an hour.",
    "Before printing reached Europe, every book there was copied by hand. A large volume could take a scribe more than "
    "a year, so few people ever owned one.",
    "Rain will spread from the west during the afternoon, turning to snow on higher ground. Tomorrow should be dry, "
    "bright and much colder.",
    "def mean(values):\n    if not values:\n        raise ValueError('empty')\n    return sum(values) / len(values)",
    "The visitors scored twice in the first ten minutes and spent the rest of the match defending. Their goalkeeper "
    "saved a penalty just before the final whistle.",
    "It is a quiet, patient film, and the last scene is wonderful. I have recommended it to everyone I know.",
    "Tomatoes need sun, steady watering and something to climb. Pinch out the side shoots each week, so that the plant "
    "puts its strength into the fruit.",
)
