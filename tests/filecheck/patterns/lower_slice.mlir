// RUN: PATTERN=LowerSlice --check-each | filecheck %s

// The step becomes dense ops between two casts.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "fires"} : !r
  %0 = dist.slice(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "fires"
// CHECK-NEXT: dist.dtensor_to_local(%fires)
// CHECK-NEXT: #dist.offset<#mesh, [a], size = 4>
// CHECK-NEXT: size = 4, plus = 2>
// CHECK-NEXT: pd_op.slice{{.*}} : tensor<2x4xf32>
// CHECK-NEXT: dist.dtensor_from_local
// CHECK-NEXT: pir.shadow_output

// -----

// Ranks whose tiles differ need programs of their own first.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<3x4xf32, #mesh, [replicate]>
!s = !dist.tensor<3x4xf32, #mesh, [shard(0)]>
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "uneven"} : !r
  %0 = dist.slice(%x) : !s
  pir.shadow_output(%0) {output_name = "y"}
})

// CHECK-LABEL: name = "uneven"
// CHECK-NEXT: dist.slice(%uneven)

// -----

// Before pruning, no rank has a program of its own.
#mesh = #dist.mesh<[a = 2]>
!r = !dist.tensor<4x4xf32, #mesh, [replicate]>
!s = !dist.tensor<4x4xf32, #mesh, [shard(0)]>
%x = pd_op.data() {name = "unpruned"} : !r
%0 = dist.slice(%x) : !s
pir.shadow_output(%0) {output_name = "y"}

// CHECK-LABEL: name = "unpruned"
// CHECK-NEXT: dist.slice(%unpruned)
