// RUN: ROUNDTRIP

#mesh = #dist.mesh<[mp = 2]>
!rows = !dist.tensor<8x4xf32, #mesh, [shard(0)]>
!whole = !dist.tensor<8x4xf32, #mesh, [replicate]>

// Between the casts, each rank works on its own tile, with a group and an offset that depend on the rank.
pir.program() {ranks = #dist.ranks<[0, 1]>} ({
  %x = pd_op.data() {name = "x"} : !rows
  %tile = dist.dtensor_to_local(%x) : tensor<4x4xf32>
  %start = pd_op.full() {value = #dist.offset<#mesh, [mp], size = 8, plus = 4, sign = -1>} : tensor<1xi64>
  %joined = pd_op.all_gather(%tile) {group = #dist.group<#mesh, [mp]>, nranks = 2} : tensor<8x4xf32>
  %y = dist.dtensor_from_local(%joined) : !whole
})

// CHECK:      pir.program() {ranks = #dist.ranks<[0, 1]>} ({
// CHECK-NEXT:   %x = pd_op.data() {name = "x"} : !f32_8x4_S0
// CHECK-NEXT:   %0 = dist.dtensor_to_local(%x) : tensor<4x4xf32>
// CHECK-NEXT:   %1 = pd_op.full() {value = #dist.offset<#mesh, [mp], size = 8, plus = 4, sign = -1>} : tensor<1xi64>
// CHECK-NEXT:   %2 = pd_op.all_gather(%0) {group = #dist.group<#mesh, [mp]>, nranks = 2} : tensor<8x4xf32>
// CHECK-NEXT:   %3 = dist.dtensor_from_local(%2) : !f32_8x4_R
// CHECK-NEXT: })
