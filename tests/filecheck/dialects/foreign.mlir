// RUN: ROUNDTRIP
// RUN: pir-opt --load %plugins/plain_passes.py %s --exp-to-constant=value=1.5 --dist-to-dense --double-constants | filecheck %s --check-prefix MADE

// Other dialects' ops keep their properties and types, and a later pass still matches their classes.
#mesh = #dist.mesh<[a = 2]>
%x = pd_op.data() {name = "x"} : !dist.tensor<4xf32, #mesh, [shard(0)]>
%0 = pd_op.exp(%x) : tensor<4xf32>
%1 = arith.mulf %0, %0 fastmath<fast> : tensor<4xf32>
%2 = "mine.count"(%1) <{limit = 3 : i32}> {note = "kept"} : (tensor<4xf32>) -> index
pir.shadow_output(%1) {output_name = "y"}

// CHECK: "arith.mulf"(%0, %0) <{fastmath = #arith.fastmath<fast>}> : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
// CHECK: "mine.count"(%1) <{limit = 3 : i32}> {note = "kept"} : (tensor<4xf32>) -> index

// MADE: "arith.constant"() <{value = dense<3.0{{.*}}> : tensor<4xf32>}>
// MADE: pd_op.all_gather(%x)
// MADE: "arith.addf"
// MADE: "mine.count"({{.*}}) <{limit = 3 : i32}> {note = "kept"} : (tensor<4xf32>) -> index
