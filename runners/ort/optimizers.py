"""The names of ONNX Runtime's graph transformers and rewrite rules, as of release 1.32.

A session ignores a name that its release lacks. A pass that is missing here is reported by its level.
"""

OPTIMIZER_NAMES = """
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite
    DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination ConstantFolding MatMulAddFusion
    ReshapeFusion SliceConcatToSpaceToDepthFusion GeluFusion GeluFusionL1 LayerNormFusion LayerNormFusionL1
    QDQPropagationTransformer WeightBiasQuantization WhereDummyDq DQMatMulNBitsFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer QDQSelectorActionTransformer
    GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion ConvActivationFusion
    GeluFusionL2 LayerNormFusionL2 SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion
    GatherSliceToSplitFusion GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion
    SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion SwiGluFusion BiasSoftmaxFusion
    BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion MatMulNBitsFusion
    GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer NchwcTransformer NhwcTransformer
    GroupQueryAttentionFusion ConvAddActivationFusion FuseFp16InitializerToFp32NodeTransformer
""".split()  # noqa: SIM905
