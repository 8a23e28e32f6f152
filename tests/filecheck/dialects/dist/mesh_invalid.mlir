// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{a mesh has 1 to 8 axes, not 0}}
#mesh = #dist.mesh<[]>

// -----

// expected-error @below {{a mesh has 1 to 8 axes, not 9}}
#mesh = #dist.mesh<[a = 1, b = 1, c = 1, d = 1, e = 1, f = 1, g = 1, h = 1, i = 1]>

// -----

// expected-error @below {{a mesh axis has size 0; sizes start at 1}}
#mesh = #dist.mesh<[dp = 0]>

// -----

// expected-error @below {{the limit is 1048576}}
#mesh = #dist.mesh<[dp = 100000, mp = 100000]>

// -----

// expected-error @below {{the mesh repeats an axis name}}
#mesh = #dist.mesh<[dp = 2, dp = 2]>

// -----

// expected-error @below {{the mesh has 2 places but lists 3 ranks}}
#mesh = #dist.mesh<[dp = 2], ranks = [0 to 2]>

// -----

// expected-error @below {{process id 1 is repeated}}
#mesh = #dist.mesh<[dp = 2], ranks = [1, 1]>

// -----

// expected-error @below {{process id -1 is negative}}
#mesh = #dist.mesh<[dp = 2], ranks = [-1, 0]>

// -----

// expected-error @below {{process id 1048576 is beyond the limit of 1048576}}
#mesh = #dist.mesh<[dp = 2], ranks = [0, 1048576]>

// -----

// expected-error @below {{more than 1048576 ranks are listed}}
#ranks = #dist.ranks<[0 to 1048576]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{the mesh has no axis 'mp'; it has dp}}
#group = #dist.group<#mesh, [mp]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{the group repeats an axis}}
#group = #dist.group<#mesh, [dp, dp]>

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{an offset has size, plus and sign, not 'minus'}}
#offset = #dist.offset<#mesh, [dp], size = 8, minus = 1>
