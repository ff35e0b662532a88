<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x000000ff" complete_cpuset="0x000000ff" nodeset="0x00000003" complete_nodeset="0x00000003" allowed_cpuset="0x000000ff" allowed_nodeset="0x00000003" gp_index="1">
    <info name="Description" value="Invented: 2 sockets, each with 1 NIC"/>
    <object type="Package" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="2">
      <object type="NUMANode" os_index="0" cpuset="0x0000000f" complete_cpuset="0x0000000f" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="3"/>
      <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="4"/>
      <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="5"/>
      <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="6"/>
      <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="7"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-7f]" gp_index="8">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[10-10]" pci_busid="0000:00:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="9">
          <object type="PCIDev" pci_busid="0000:10:08.0" pci_type="0207 [15b3:1021] [0000:0000] 00" gp_index="10">
            <object type="OSDev" name="mlx5_0" osdev_type="3" gp_index="11"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x000000f0" complete_cpuset="0x000000f0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="12">
      <object type="NUMANode" os_index="1" cpuset="0x000000f0" complete_cpuset="0x000000f0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="13"/>
      <object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="14"/>
      <object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="15"/>
      <object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="16"/>
      <object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="17"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[80-ff]" gp_index="18">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[90-90]" pci_busid="0000:80:01.0" pci_type="0604 [1000:c030] [0000:0000] 00" gp_index="19">
          <object type="PCIDev" pci_busid="0000:90:08.0" pci_type="0207 [15b3:1021] [0000:0000] 00" gp_index="20">
            <object type="OSDev" name="mlx5_1" osdev_type="3" gp_index="21"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
