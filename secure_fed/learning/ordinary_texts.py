"""Made-up passages on many subjects, whose mean features centre a text encoder.

They are public and come from no party's data, so they cost no privacy. A model's file stores the
centre itself, so it does not depend on them.
"""

ORDINARY_TEXTS = (
    "I ordered it on a Monday and it came in a brown box later that week. I have used it a few "
    "times since then, and my sister has tried it too. Some things about it are as I expected, "
    "and some are not.",
    "The patient was seen in the clinic this morning for a routine visit. She reports no change "
    "since last time. Blood tests were taken, and we will review the results in three months.",
    "Hello, I am writing about my account. Could you tell me when the next payment is due, and "
    "whether I need to send the form again? Thank you.",
    "The council met on Thursday to discuss next year's budget. Members heard reports on roads, "
    "schools and housing, and a vote is expected before the end of the month.",
    "We measured the samples at three temperatures and compared them with a control group. The "
    "results are given in the table, and their limits are discussed below.",
    "To set up the device, connect the cable, press the button on the side, and wait until the "
    "light stops blinking. Then open the settings and choose a network.",
    "We stayed for two nights in June. The room was on the third floor, breakfast was served "
    "until ten, and the station is about a quarter of an hour away on foot.",
    "The story follows two brothers who leave their village after the war. It moves between past "
    "and present, and the second half is told by their daughter.",
    "Findings: the heart is of the usual size. There is a small opacity at the base of the left "
    "lung. Impression: compare with the earlier images, and follow up as needed.",
    "This agreement begins on the date of signature and runs for one year. Either party may end "
    "it by giving thirty days' notice in writing.",
    "anyone know if the game is still on tonight? i heard it might get moved to sunday",
    "Sales were level in the second quarter, and the company kept its forecast for the year. Its "
    "shares closed about where they had opened.",
    "When I run the program after the update, it prints a message and asks me to log in again. "
    "This happens on both of our computers. Here are the steps that I took.",
    "Cut the onions, heat some oil in a large pan, and cook them for ten minutes. Add the rice "
    "and the stock, cover, and leave it on a low flame.",
    "I have had a headache on and off since last week, mostly in the evening. I take one tablet "
    "a day. Should I make an appointment, or wait and see?",
    "I have been thinking about this for a while. There are things that I like and things that I "
    "would change, and other people may well feel differently about it.",
)
