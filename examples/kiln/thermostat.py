"""The controller of kiln.c. It holds 950 degrees, whatever the price."""


def rule(observation):
    degrees, _price = observation
    return [37.5 + 0.05 * (950 - degrees)]
