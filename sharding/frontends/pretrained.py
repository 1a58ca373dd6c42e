"""The reference of `verify --reference transformers`, for a model of any front end."""

from sharding.frontends.protocol import FrontEnd, Reference


def transformers_reference(front_end: FrontEnd) -> Reference:
    kind = front_end.plain_kind()
    from sharding.frontends.transformers.reference import pretrained_reference

    return pretrained_reference(front_end.theta, front_end.config, kind)
