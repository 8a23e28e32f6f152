// RUN: OPT --legalize-for-paddle | filecheck %s

// An average is a scaled sum.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "averaged"} : !dist.tensor<4xf32, #mesh, [partial(avg)]>
%0 = dist.reshard(%x) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "averaged"
// CHECK: value = 0.5
// CHECK-NEXT: pd_op.scale
// CHECK-NEXT: pd_op.all_reduce({{.*}}reduce_type = 0

// -----

// Booleans travel as integers.
%x = pd_op.data() {name = "mask"} : !dist.tensor<4xi1, #dist.mesh<[a = 1]>, [replicate]>
%0 = dist.reshard(%x) : !dist.tensor<4xi1, #dist.mesh<[a = 1], ranks = [1]>, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "mask"
// CHECK-NEXT: pd_op.cast{{.*}}tensor<4xi8>
// CHECK-NEXT: pd_op.send_v2
// CHECK: pd_op.recv_v2{{.*}}tensor<4xi8>
// CHECK-NEXT: pd_op.cast{{.*}}tensor<4xi1>

// -----

// An uneven shard of 16-bit floats is padded by a concat.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "uneven"} : !dist.tensor<3xf16, #mesh, [shard(0)]>
%0 = dist.reshard(%x) : !dist.tensor<3xf16, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "uneven"
// CHECK: ranks = #dist.ranks<[1]>
// CHECK-NOT: pd_op.pad
// CHECK: pd_op.concat
// CHECK-NEXT: pd_op.all_gather

// -----

// A rank with an empty tile computes nothing.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "sparse"} : !dist.tensor<1x4xf32, #mesh, [shard(0)]>
%0 = pd_op.tanh(%x) : tensor<1x4xf32>
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "sparse"
// CHECK-NEXT: pd_op.tanh
// CHECK: ranks = #dist.ranks<[1]>
// CHECK-NOT: pd_op.tanh
// CHECK: pd_op.full(){{.*}}tensor<0x4xf32>

// -----

// The master is the parameter, and the weight its rounded copy.
%g = pd_op.data() {name = "gradient"} : tensor<4xbf16>
%w = pir.parameter() {parameter_name = "w"} : tensor<4xbf16>
%master = pd_op.data() {name = "master", persistable = [true]} : tensor<4xf32>
%rate = pd_op.full() {value = 0.5} : tensor<1xf32>
%0, %1 = pd_op.sgd_(%w, %rate, %g, %master) {multi_precision = true} : tensor<4xbf16>, tensor<4xf32>

// CHECK-LABEL: name = "gradient"
// CHECK: pd_op.sgd_(%master,
// CHECK-NEXT: pd_op.cast
// CHECK-NEXT: pd_op.assign_out_(%{{.*}}, %w)
