// RUN: pir-opt --split-input-file --verify-diagnostics %s

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [partial(sum)]>
// expected-error @below {{it turns sharded axes into replicated ones, but 'a' goes from partial(sum) to replicate}}
%y = dist.all_gather(%x) : !dist.tensor<6x4xf32, #mesh, [replicate]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{it turns partial axes into replicated ones}}
%y = dist.all_reduce(%x) : !dist.tensor<6x4xf32, #mesh, [replicate]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [replicate]>
// expected-error @below {{it turns partial axes into sharded ones}}
%y = dist.reduce_scatter(%x) : !dist.tensor<6x4xf32, #mesh, [shard(0)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [partial(sum)]>
// expected-error @below {{it turns replicated axes into sharded ones}}
%y = dist.slice(%x) : !dist.tensor<6x4xf32, #mesh, [shard(0)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{it turns sharded axes into ones that split other dimensions}}
%y = dist.all_to_all(%x) : !dist.tensor<6x4xf32, #mesh, [replicate]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [partial(sum)]>
// expected-error @below {{it turns axes that are not partial into partial ones}}
%y = dist.to_partial(%x) : !dist.tensor<6x4xf32, #mesh, [partial(max)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{a shard can only become a partial sum}}
%y = dist.to_partial(%x) : !dist.tensor<6x4xf32, #mesh, [partial(max)]>

// -----

#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [replicate, partial(sum)]>
// expected-error @below {{the new reduction does not commute with one that is pending}}
%y = dist.to_partial(%x) : !dist.tensor<6x4xf32, #mesh, [partial(max), partial(sum)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{it cannot change the mesh}}
%y = dist.all_gather(%x) : !dist.tensor<6x4xf32, #dist.mesh<[a = 2], ranks = [2, 3]>, [replicate]>

// -----

#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0), shard(0)]>
// expected-error @below {{it can add or remove only the last axes that split a dimension}}
%y = dist.all_gather(%x) : !dist.tensor<6x4xf32, #mesh, [replicate, shard(0)]>

// -----

#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0), shard(0)]>
// expected-error @below {{several only if they are even}}
%y = dist.all_gather(%x) : !dist.tensor<6x4xf32, #mesh, [replicate, replicate]>

// -----

#mesh = #dist.mesh<[a = 2, b = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [partial(sum), partial(max)]>
// expected-error @below {{later axes reduce first}}
%y = dist.all_reduce(%x) : !dist.tensor<6x4xf32, #mesh, [replicate, partial(max)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{the two types give rank 0 different tiles}}
%y = dist.relabel(%x) : !dist.tensor<6x4xf32, #mesh, [shard(1)]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [partial(sum)]>
// expected-error @below {{it cannot change what is partial}}
%y = dist.exchange(%x) : !dist.tensor<6x4xf32, #mesh, [replicate]>

// -----

#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<6x4xf32, #mesh, [shard(0)]>
// expected-error @below {{it needs tiles of one shape on one mesh}}
%y = dist.permute(%x) : !dist.tensor<6x4xf32, #mesh, [replicate]>
