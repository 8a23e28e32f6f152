// RUN: %untraced not pir-opt %s --load %plugins/faulty.py --chatty --split-input-file --verify-diagnostics 2>%t | filecheck %s
// RUN: filecheck %s --check-prefix=FAULT < %t

%x = pd_op.data() {name = "remarked"} : tensor<4xf32>
// expected-remark @below {{a relu}}
%0 = pd_op.relu(%x) : tensor<4xf32>

// CHECK: name = "remarked"

// -----

%x = pd_op.data() {name = "crashes"} : tensor<4xf32>
%0 = pd_op.tanh(%x) : tensor<4xf32>

// FAULT-NOT: remark:
// FAULT:     mlir:12:1: error: internal fault: KeyError
// FAULT:     pir-reduce {{.*}} --test

// -----

%x = pd_op.data() {name = "unexpected"} : tensor<4xf32>
%0 = pd_op.relu(%x) : tensor<4xf32>

// CHECK: name = "unexpected"
// FAULT: mlir:22:1: error: unexpected remark: a relu
