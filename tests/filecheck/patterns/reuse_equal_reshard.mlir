// RUN: PATTERN=ReuseEqualReshard --check-each | filecheck %s

// One gather serves both.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "equal"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "equal"
// CHECK-NEXT: %0 = dist.reshard(%equal)
// CHECK-NEXT: pir.shadow_output(%0)
// CHECK-NEXT: pir.shadow_output(%0)

// -----

// The targets differ.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
!t = !dist.tensor<4x4xf32, #mesh, [shard(1)]>
%x = pd_op.data() {name = "different"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) : !t
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "different"
// CHECK-NEXT: %0 = dist.reshard(%different)
// CHECK: dist.reshard(%different)

// -----

// The second gather lets the first copy be freed.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "anchored"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) {anchored = true} : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "anchored"
// CHECK-NEXT: %0 = dist.reshard(%anchored)
// CHECK: dist.reshard(%anchored)

// -----

// The first copy is meant to be short-lived.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "first_anchored"} : !s
%0 = dist.reshard(%x) {anchored = true} : !r
%1 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "first_anchored"
// CHECK-NEXT: %0 = dist.reshard(%first_anchored)
// CHECK: dist.reshard(%first_anchored)

// -----

// The source changes in between.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "written"} : !s
%0 = dist.reshard(%x) : !r
%w = pd_op.relu_(%x) : !s
%1 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "written"
// CHECK-NEXT: %0 = dist.reshard(%written)
// CHECK: dist.reshard(%written)

// -----

// The first copy is overwritten.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "first_written"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) : !r
%w = pd_op.relu_(%0) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "first_written"
// CHECK-NEXT: %0 = dist.reshard(%first_written)
// CHECK: dist.reshard(%first_written)

// -----

// The second copy is overwritten.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "second_written"} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) : !r
%w = pd_op.relu_(%1) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "second_written"
// CHECK-NEXT: %0 = dist.reshard(%second_written)
// CHECK: dist.reshard(%second_written)

// -----

// Forward cannot read what backward makes.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "later_role"} : !s
%0 = dist.reshard(%x) {op_role = "backward"} : !r
%1 = dist.reshard(%x) : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "later_role"
// CHECK-NEXT: %0 = dist.reshard(%later_role)
// CHECK: dist.reshard(%later_role)

// -----

// The weight is gathered afresh for backward.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "regathered", regather = true} : !s
%0 = dist.reshard(%x) : !r
%1 = dist.reshard(%x) {op_role = "backward"} : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "z"}

// CHECK-LABEL: name = "regathered"
// CHECK-NEXT: %0 = dist.reshard(%regathered)
// CHECK: dist.reshard(%regathered)
