// RUN: OPT | filecheck %s
// RUN: OPT --dist-to-dense | filecheck %s --check-prefix DENSE

// Placements are attributes of their own, and stand in short form inside a type.
#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "x", mine = [#dist.shard<1>, #dist.replicate, #dist.partial<max>], whole = #dist.placements<#mesh, [shard(0), partial]>} : !dist.tensor<4x6xf32, #mesh, [shard(-1), shard(1)]>
pir.shadow_output(%x) {output_name = "y"}

// CHECK: !dist.tensor<4x6xf32, #mesh, [shard(1), shard(1)]>
// CHECK: mine = [#dist.shard<1>, #dist.replicate, #dist.partial<max>]
// CHECK-SAME: whole = #dist.placements<#dist.mesh<[a = 2, b = 2]>, [shard(0), partial(sum)]>
// Two axes split one dimension in turn: 6 is 3 and 3, and 3 is 2 and 1.
// DENSE: #dist.ranks<[0, 2]>
// DENSE-NEXT: tensor<4x2xf32>
// DENSE: #dist.ranks<[1, 3]>
// DENSE-NEXT: tensor<4x1xf32>

// -----

#mesh = #dist.mesh<[a = 2]>
%sum = pd_op.data() {name = "sum"} : !dist.tensor<4xf32, #mesh, [partial(sum)]>
%0 = dist.reshard(%sum) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(sum)]
// DENSE: pd_op.all_reduce(%sum){{.*}}reduce_type = 0}

// -----

#mesh = #dist.mesh<[a = 2]>
%max = pd_op.data() {name = "max"} : !dist.tensor<4xf32, #mesh, [partial(max)]>
%0 = dist.reshard(%max) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(max)]
// DENSE: pd_op.all_reduce(%max){{.*}}reduce_type = 1}

// -----

#mesh = #dist.mesh<[a = 2]>
%min = pd_op.data() {name = "min"} : !dist.tensor<4xf32, #mesh, [partial(min)]>
%0 = dist.reshard(%min) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(min)]
// DENSE: pd_op.all_reduce(%min){{.*}}reduce_type = 2}

// -----

#mesh = #dist.mesh<[a = 2]>
%prod = pd_op.data() {name = "prod"} : !dist.tensor<4xf32, #mesh, [partial(prod)]>
%0 = dist.reshard(%prod) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(prod)]
// DENSE: pd_op.all_reduce(%prod){{.*}}reduce_type = 3}

// -----

#mesh = #dist.mesh<[a = 2]>
%avg = pd_op.data() {name = "avg"} : !dist.tensor<4xf32, #mesh, [partial(avg)]>
%0 = dist.reshard(%avg) : !dist.tensor<4xf32, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(avg)]
// DENSE: pd_op.all_reduce(%avg){{.*}}reduce_type = 4}

// -----

#mesh = #dist.mesh<[a = 2]>
%any = pd_op.data() {name = "any"} : !dist.tensor<4xi1, #mesh, [partial(any)]>
%0 = dist.reshard(%any) : !dist.tensor<4xi1, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(any)]
// DENSE: pd_op.all_reduce(%any){{.*}}reduce_type = 1}

// -----

#mesh = #dist.mesh<[a = 2]>
%all = pd_op.data() {name = "all"} : !dist.tensor<4xi1, #mesh, [partial(all)]>
%0 = dist.reshard(%all) : !dist.tensor<4xi1, #mesh, [replicate]>
pir.shadow_output(%0) {output_name = "y"}

// CHECK: [partial(all)]
// DENSE: pd_op.all_reduce(%all){{.*}}reduce_type = 2}
