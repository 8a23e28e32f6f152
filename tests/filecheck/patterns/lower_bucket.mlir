// RUN: PATTERN=LowerBucket --check-each | filecheck %s

// One collective serves the bucket.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "together"} : !p
  %z = pd_op.data() {name = "z"} : !p
  %0 = dist.all_reduce(%x) {bucket = 0} : !r
  %1 = dist.all_reduce(%z) {bucket = 0} : !r
  pir.shadow_output(%0) {output_name = "y"}
  pir.shadow_output(%1) {output_name = "w"}
})

// CHECK-LABEL: name = "together"
// CHECK: pd_op.concat
// CHECK-NEXT: pd_op.all_reduce{{.*}} : tensor<32xf32>
// CHECK-NOT: all_reduce
// CHECK: pir.shadow_output

// -----

// Two buckets stay apart.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "apart"} : !p
  %z = pd_op.data() {name = "z"} : !p
  %0 = dist.all_reduce(%x) {bucket = 0} : !r
  %1 = dist.all_reduce(%z) {bucket = 1} : !r
  pir.shadow_output(%0) {output_name = "y"}
  pir.shadow_output(%1) {output_name = "w"}
})

// CHECK-LABEL: name = "apart"
// CHECK: dist.all_reduce(%apart)
// CHECK-NEXT: dist.all_reduce

// -----

// Neighbours without a number are no bucket.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "unmarked"} : !p
  %z = pd_op.data() {name = "z"} : !p
  %0 = dist.all_reduce(%x) : !r
  %1 = dist.all_reduce(%z) : !r
  pir.shadow_output(%0) {output_name = "y"}
  pir.shadow_output(%1) {output_name = "w"}
})

// CHECK-LABEL: name = "unmarked"
// CHECK: dist.all_reduce(%unmarked)
// CHECK-NEXT: dist.all_reduce

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!p = !dist.tensor<4x4xf32, #mesh, [partial(sum)]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
%x = pd_op.data() {name = "unpruned"} : !p
%z = pd_op.data() {name = "z"} : !p
%0 = dist.all_reduce(%x) {bucket = 0} : !r
%1 = dist.all_reduce(%z) {bucket = 0} : !r
pir.shadow_output(%0) {output_name = "y"}
pir.shadow_output(%1) {output_name = "w"}

// CHECK-LABEL: name = "unpruned"
// CHECK: dist.all_reduce(%unpruned)
// CHECK-NEXT: dist.all_reduce
