"""The machines that NCCL is told it runs on, and the variables that keep it on this one."""

import os
from dataclasses import dataclass

CPU = 'affinity="ffffffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143"'

ON_LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_CONF_FILE": os.devnull,
    **{f"NCCL_{kind}_PLUGIN": "none" for kind in ("NET", "GIN", "TUNER", "PROFILER", "ENV")},
}


@dataclass(frozen=True)
class Machine:
    """Each node has eight H100s, on two CPUs. The job uses the first `gpus` of them."""

    nodes: int
    gpus: int
    nvswitch: bool = True
    nvls: bool = False

    @property
    def ranks(self):
        return self.nodes * self.gpus

    @property
    def network_cards(self):
        return 8 if self.nodes > 1 else 0

    def variables(self, folder):
        """For a process of the real library, in place of the NCCL variables of this one."""
        (folder / "topology.xml").write_text(self._topology())
        own = {name: text for name, text in os.environ.items() if not name.startswith("NCCL_")}
        return own | ON_LOOPBACK | {"NCCL_TOPO_FILE": str(folder / "topology.xml")}

    def _topology(self):
        cpus = [
            f'<cpu numaid="{cpu}" {CPU}>{"".join(map(self._switch, gpus))}</cpu>'
            for cpu, gpus in enumerate([range(4), range(4, 8)])
        ]
        return f'<system version="1">{"".join(cpus)}</system>\n'

    def _switch(self, gpu):
        """A PCI switch, with a GPU and perhaps a network card."""
        links = "".join(
            f'<nvlink target="0000:{0xE0 + switch:x}:00.0" count="{count}" tclass="0x068000"/>'
            for switch, count in enumerate([4, 5, 5, 4] if self.nvswitch else [])
        )
        inside = self._pci(0x80 + gpu, 0x030200, f'<gpu dev="{gpu}" sm="90" gdr="1">{links}</gpu>')
        if self.network_cards:
            inside += self._pci(0xA0 + gpu, 0x020700, f'<nic><net name="mlx5_{gpu}"/></nic>')
        return self._pci(0x40 + gpu, 0x060400, inside)

    def _pci(self, bus, kind, inside):
        """Without NVSwitch it is slow PCIe, on which NCCL gives a ring fewer threads."""
        speed, width = (32, 16) if self.nvswitch else (8, 8)
        link = f'link_speed="{speed}.0 GT/s PCIe" link_width="{width}"'
        return f'<pci busid="0000:{bus:x}:00.0" class="{kind:#08x}" {link}>{inside}</pci>'


NVSWITCH = Machine(1, 8)
PCIE = Machine(1, 4, nvswitch=False)
TWO_BY_EIGHT = Machine(2, 8)
FOUR_BY_ONE = Machine(4, 1)
