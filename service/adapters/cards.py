"""What a2ad keeps of another agent's card: who it is and what it does, not how it is reached."""

from typing import Any

from a2ad.core import values
from a2ad.core.parts import TEXT
from a2ad.generated import a2a_pb2 as pb

from ..api.agent import Extension
from ..api.skill import Skill


def attributes_of(card: pb.AgentCard) -> dict[str, Any]:
    """By the names that they have on an Agent."""
    provider = card.provider
    return {
        "name": card.name,
        "description": card.description,
        "version": card.version or "1.0.0",
        "provider": (provider.organization, provider.url) if card.HasField("provider") else None,
        "documentation_url": card.documentation_url or None,
        "icon_url": card.icon_url or None,
        "extensions": tuple(
            Extension(e.uri, e.description, e.required, values.struct_to_python(e.params))
            for e in card.capabilities.extensions
        ),
    }


def needs_authentication(card: pb.AgentCard) -> bool:
    """An empty requirement lets anyone in. Many cards name a scheme and no requirement."""
    stated = [card.security_requirements, *(each.security_requirements for each in card.skills)]
    if not any(stated):
        return bool(card.security_schemes)
    return any(options and all(each.schemes for each in options) for options in stated)


def skills_of(card: pb.AgentCard, tenant: str, **options: Any) -> dict[str, Skill]:
    """At least one. `options` are the fields of Skill that a card does not give."""
    skills: dict[str, Skill] = {}
    for skill in card.skills or [pb.AgentSkill(id=tenant, description=card.description)]:
        if skill.id not in skills:
            skills[skill.id] = Skill(
                id=skill.id,
                name=skill.name or skill.id,
                description=skill.description or skill.id,
                tags=skill.tags[:] or [skill.id],
                examples=skill.examples[:],
                input_modes=skill.input_modes[:] or card.default_input_modes[:] or [TEXT],
                output_modes=skill.output_modes[:] or card.default_output_modes[:] or [TEXT],
                default=not skills,
                enforces_modes=False,
                **options,
            )
    return skills
