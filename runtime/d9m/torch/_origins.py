from d9m._messages import Place


def complete(place: Place) -> Place:
    return place
