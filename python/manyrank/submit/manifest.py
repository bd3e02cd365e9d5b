"""A Kubernetes manifest, whose values know their lines, and the pods that it describes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import yaml

from manyrank.submit.grammar import OptionError
from manyrank.submit.submission import Task
from manyrank.submit.surroundings import behind_own_paths, working_folder

GPU_RESOURCE = "nvidia.com/gpu"


@dataclass(frozen=True)
class Field:
    """A value of the manifest, which may be absent. Scalars stay as they were typed."""

    name: str
    node: yaml.Node | None
    line: int  # its own, or else that of its parent

    def __bool__(self) -> bool:
        return self.node is not None and not self.node.tag.endswith(":null")

    def __getitem__(self, key: str) -> "Field":
        if not self:
            return Field(key, None, self.line)
        mapping = self._expect(yaml.MappingNode, "a mapping")
        yaml.SafeLoader("").flatten_mapping(mapping)
        found = [(name, value) for name, value in mapping.value if name.value == key]
        if not found:
            return Field(key, None, self.line)
        return Field(key, found[-1][1], found[-1][0].start_mark.line + 1)

    def __iter__(self) -> Iterator["Field"]:
        items = self._expect(yaml.SequenceNode, "a list").value if self else []
        return (Field(f"an item of {self.name}", item, item.start_mark.line + 1) for item in items)

    def text(self, default: str = "") -> str:
        return str(self._expect(yaml.ScalarNode, "text").value) if self else default

    def count(self, default: int) -> int:
        if not re.fullmatch(r"[0-9]{1,6}", text := self.text(str(default))):
            raise self.error(f"{self.name} must be a number")
        return int(text)

    def error(self, text: str) -> OptionError:
        return OptionError(text, self.line)

    def _expect(self, kind: type, what: str) -> yaml.Node:
        if not isinstance(self.node, kind):
            raise self.error(f"{self.name} must be {what}")
        return self.node


def documents_in(text: str) -> list[Field]:
    try:
        nodes = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        raise OptionError(f"this is no valid YAML: {error.problem}", line) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise OptionError(f"this is no valid YAML: {str(error).splitlines()[0]}") from None
    return [Field("a document", node, node.start_mark.line + 1) for node in nodes]


class Replicas:
    """The pods of one role, such as Worker. Notices go to `notices`."""

    def __init__(self, spec: Field, notices: list[str], container: str = "") -> None:
        self.spec, self._notices = spec, notices
        self.count = spec["replicas"].count(1) if spec else 0
        pod = spec["template"]["spec"]
        containers = list(pod["containers"])
        if spec and not containers:
            raise pod.error(f"{spec.name} has no container")
        named = [one for one in containers if one["name"].text() == container]
        self.container = [*named, *containers, pod["containers"]][0]
        if len(containers) > 1 or list(pod["initContainers"]):
            notices.append(f"of the containers of {spec.name}, only the main one ran")
        if image := self.container["image"].text():
            notices.append(f"the image {image} was not opened")

    @property
    def gpus(self) -> int:
        resources = self.container["resources"]
        return resources["limits"][GPU_RESOURCE].count(resources["requests"][GPU_RESOURCE].count(0))

    def variables(self, pod: str, namespace: str) -> dict[str, str]:
        """Those that the container asks for."""
        variables: dict[str, str] = {}
        fields = {"metadata.name": pod, "spec.nodeName": pod, "metadata.namespace": namespace}
        for entry in self.container["env"]:
            name, source = entry["name"].text(), entry["valueFrom"]
            if not re.fullmatch(r"[^=\0]+", name):
                raise entry.error("a variable needs a name")
            if not source:
                variables[name] = _expanded(entry["value"].text(), variables)
            elif (path := source["fieldRef"]["fieldPath"].text()) in fields:
                variables[name] = fields[path]
            elif path == "status.podIP":
                variables[name] = pod
            else:
                self._notices.append(f"{name} comes from the cluster, so it kept its value here")
        if self.container["envFrom"]:
            self._notices.append("envFrom comes from the cluster, so it set nothing here")
        return behind_own_paths(variables)

    def task(self, node: int, variables: Mapping[str, str]) -> Task:
        command, arguments = self.container["command"], self.container["args"]
        if not command and next(iter(arguments), command).text("-").startswith("-"):
            raise self.container.error(
                f"{self.spec.name} runs its image's entry point, but manyrank opens no image: add"
                " the command"
            )
        if not command:
            self._notices.append(f"{self.spec.name} has no command, so its args ran as one")
        words = [_expanded(word.text(), variables) for word in (*command, *arguments)]
        if not words or any("\0" in text for text in (*words, *variables.values())):
            raise self.container.error("the command is empty, or has a null character")
        folder = working_folder(self.container["workingDir"].text(), self._notices.append)
        return Task(node, words, dict(variables), folder)


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    """Kubernetes replaces $(NAME) if it knows the name, and $$ by $."""
    return re.sub(
        r"\$\$|\$\(([^()]*)\)",
        lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
        text,
    )
