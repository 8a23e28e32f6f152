// RUN: pir-opt --split-input-file --verify-diagnostics %s

// expected-error @below {{before its definition}}
%0 = "pd_op.relu"(%x) : (tensor<2xf32>) -> tensor<2xf32>
%x = pd_op.data() {name = "x"} : tensor<2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{pd_op.relu cannot hold regions}}
%y = "pd_op.relu"(%x) ({
}) : (tensor<2xf32>) -> tensor<2xf32>

// -----

"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
"other.nest"() ({ "other.nest"() ({ "other.nest"() ({ "other.nest"() ({
// expected-error @below {{other.nest cannot hold regions 32 deep}}
"other.nest"() ({
}) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> ()
}) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> ()
}) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> ()
}) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> () }) : () -> ()
}) : () -> ()

// -----

pir.program() {ranks = #dist.ranks<[0, 1]>} ({
})
// expected-error @below {{rank 1 has two programs}}
pir.program() {ranks = #dist.ranks<[1, 2]>} ({
})

// -----

// An op before a program.
%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{a module holds either one main program or only pir.program ops}}
pir.program() {ranks = #dist.ranks<[0]>} ({
})

// -----

// An op after a program.
pir.program() {ranks = #dist.ranks<[0]>} ({
})
// expected-error @below {{a module holds either one main program or only pir.program ops}}
%x = pd_op.data() {name = "x"} : tensor<2xf32>

// -----

// A program in a program.
pir.program() {ranks = #dist.ranks<[0]>} ({
  // expected-error @below {{a module holds either one main program or only pir.program ops}}
  pir.program() {ranks = #dist.ranks<[1]>} ({
  })
})

// -----

pir.schedule() {micro_batches = 2}
// expected-error @below {{pir.startup must come first in its program, with pir.startup before pir.schedule}}
pir.startup() ({
})

// -----

%x = pd_op.data() {name = "x"} : tensor<2xf32>
// expected-error @below {{pir.schedule must come first in its program}}
pir.schedule() {micro_batches = 2}

// -----

// A startup program has no schedule.
pir.startup() ({
  // expected-error @below {{pir.schedule must come first in its program}}
  pir.schedule() {micro_batches = 2}
})

// -----

// expected-error @below {{pir.startup takes no operands and holds 1 block}}
pir.startup()

// -----

// No ranks.
// expected-error @below {{pir.program has a missing or malformed attribute 'ranks'}}
pir.program() {ranks = #dist.ranks<[]>} ({
})

// -----

// A plain array.
// expected-error @below {{pir.program has a missing or malformed attribute 'ranks'}}
pir.program() {ranks = [0, 1]} ({
})

// -----

// A job needs its micro-batch, as in "forward:0".
// expected-error @below {{pir.program has a missing or malformed attribute 'jobs'}}
pir.program() {jobs = ["forward"], ranks = #dist.ranks<[0]>} ({
})

// -----

// Each ring is an array of ranks.
// expected-error @below {{pir.program has a missing or malformed attribute 'rings'}}
pir.program() {ranks = #dist.ranks<[0]>, rings = [0, 1]} ({
})

// -----

// expected-error @below {{pir.schedule has a missing or malformed attribute 'micro_batches'}}
pir.schedule() {micro_batches = 0}

// -----

// One above the limit.
// expected-error @below {{pir.schedule has a missing or malformed attribute 'micro_batches'}}
pir.schedule() {micro_batches = 65537}

// -----

// Each stage is a mesh.
// expected-error @below {{pir.schedule has a missing or malformed attribute 'stages'}}
pir.schedule() {micro_batches = 1, order = [["forward:0"]], stages = [0]}

// -----

// Each stage has an array of jobs.
#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{pir.schedule has a missing or malformed attribute 'order'}}
pir.schedule() {micro_batches = 1, order = ["forward:0"], stages = [#mesh]}

// -----

#mesh = #dist.mesh<[dp = 2]>
// expected-error @below {{pir.schedule needs one order for each stage}}
pir.schedule() {micro_batches = 1, stages = [#mesh]}
